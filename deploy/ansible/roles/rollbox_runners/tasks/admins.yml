---
- name: Make their accounts
  ansible.builtin.user:
    name: "{{ item }}"
    shell: /bin/bash
  loop: "{{ rollbox_runners_admins | list }}"
  register: rollbox_runners_accounts

- name: Make their .ssh folders
  ansible.builtin.file:
    path: "{{ item.home | default('/home/' ~ item.item) }}/.ssh"
    state: directory
    owner: "{{ item.item }}"
    mode: "0700"
  loop: "{{ rollbox_runners_accounts.results }}"
  loop_control:
    label: "{{ item.item }}"

# A block, so that keys which the cloud or they themselves put there stay.
- name: Authorise their keys
  ansible.builtin.blockinfile:
    path: "{{ item.home | default('/home/' ~ item.item) }}/.ssh/authorized_keys"
    block: "{{ [rollbox_runners_admins[item.item]] | flatten | map('trim') | join('\n') }}"
    marker: "# {mark} rollbox"
    create: true
    owner: "{{ item.item }}"
    mode: "0600"
  loop: "{{ rollbox_runners_accounts.results }}"
  loop_control:
    label: "{{ item.item }}"

- name: Give them sudo, and take it from those who are no longer listed
  ansible.builtin.template:
    src: sudoers.j2
    dest: /etc/sudoers.d/rollbox-admins
    owner: root
    group: root
    mode: "0440"
    validate: /usr/sbin/visudo -cf %s
