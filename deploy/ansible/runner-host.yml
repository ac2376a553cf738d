---
# docs/runner-hosts.md says how to run it.
- name: Turn Ubuntu and Debian machines into runner hosts
  hosts: runners
  become: true
  roles:
    - rollbox_runners
