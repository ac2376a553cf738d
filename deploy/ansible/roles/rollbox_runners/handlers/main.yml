---
# Jobs that are running outlive a restart.
- name: Restart the runners
  ansible.builtin.systemd_service:
    name: rollbox-runners
    state: restarted
    daemon_reload: true
  when: rollbox_runners_booted
  # The start that follows fails too, and shows the log.
  failed_when: false
