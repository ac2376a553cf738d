---
- name: Install the App's key, for root alone
  ansible.builtin.copy:
    src: "{{ rollbox_runners_key | expanduser }}"
    dest: /etc/rollbox/github-app.pem
    owner: root
    group: root
    mode: "0600"
  diff: false
  notify: Restart the runners

- name: Write the service's flags
  ansible.builtin.template:
    src: runners.env.j2
    dest: /etc/rollbox/runners.env
    owner: root
    group: root
    mode: "0600"
  notify: Restart the runners

- name: Install the unit
  ansible.builtin.copy:
    src: rollbox-runners.service
    dest: /etc/systemd/system/rollbox-runners.service
    owner: root
    group: root
    mode: "0644"
  notify: Restart the runners

- name: Start it at boot
  ansible.builtin.systemd_service:
    name: rollbox-runners
    enabled: true

- name: Apply what changed
  ansible.builtin.meta: flush_handlers

- name: Start it now
  when: rollbox_runners_booted
  block:
    - name: Start the service
      ansible.builtin.systemd_service:
        name: rollbox-runners
        state: started

    - name: Wait until every slot is registered
      ansible.builtin.command: /usr/local/bin/rollbox runners --status
      register: rollbox_runners_status
      until: rollbox_runners_status.rc == 0
      retries: 60
      delay: 5
      changed_when: false
  rescue:
    - name: Read its log
      ansible.builtin.command: journalctl --unit rollbox-runners --lines 20 --output cat --no-pager
      register: rollbox_runners_log
      changed_when: false

    - name: Say why it is not healthy
      ansible.builtin.fail:
        msg: "{{ rollbox_runners_status.stdout_lines | default([]) + rollbox_runners_log.stdout_lines }}"
