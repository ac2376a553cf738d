---
- name: Hash the wheel
  ansible.builtin.stat:
    path: "{{ rollbox_runners_source | expanduser }}"
    checksum_algorithm: sha256
    follow: true
  delegate_to: localhost
  become: false
  register: rollbox_runners_wheel
  when: not rollbox_runners_from_git

# Each version has its own, so an upgrade changes no file under the jobs that are running.
- name: Name its environment
  ansible.builtin.set_fact:
    rollbox_runners_venv: /opt/rollbox/{{ (rollbox_runners_wheel.stat.checksum | default(rollbox_runners_source | hash('sha256')))[:12] }}

- name: Look whether it is complete
  ansible.builtin.stat:
    path: "{{ rollbox_runners_venv }}/complete"
  register: rollbox_runners_complete

- name: Fill it
  when: not rollbox_runners_complete.stat.exists
  vars:
    rollbox_runners_copy: "{{ rollbox_runners_venv }}/{{ rollbox_runners_source | basename }}"
  block:
    - name: Make the environment
      ansible.builtin.shell: umask 022 && {{ rollbox_runners_python | quote }} -m venv --clear {{ rollbox_runners_venv }}
      changed_when: true

    - name: Copy the wheel
      ansible.builtin.copy:
        src: "{{ rollbox_runners_source | expanduser }}"
        dest: "{{ rollbox_runners_copy }}"
        mode: "0644"
      when: not rollbox_runners_from_git

    - name: Install the package
      ansible.builtin.shell: >-
        umask 022 && {{ rollbox_runners_venv }}/bin/pip install --quiet --no-input --no-cache-dir
        {{ ('rollbox[runners] @ ' ~ rollbox_runners_source if rollbox_runners_from_git else rollbox_runners_copy ~ '[runners]') | quote }}
        && touch {{ rollbox_runners_venv }}/complete
      changed_when: true

- name: Put it on PATH
  ansible.builtin.file:
    src: "{{ rollbox_runners_venv }}/bin/rollbox"
    dest: /usr/local/bin/rollbox
    state: link
    force: true
    follow: false
  notify: Restart the runners

- name: Make its folder of settings
  ansible.builtin.file:
    path: /etc/rollbox
    state: directory
    owner: root
    group: root
    mode: "0755"

- name: Write its settings
  ansible.builtin.template:
    src: config.toml.j2
    dest: /etc/rollbox/config.toml
    owner: root
    group: root
    mode: "0644"
  # Else the file is the host's own, as `rollbox host setup` may have written it.
  when: rollbox_runners_settings | length > 0
  notify: Restart the runners
