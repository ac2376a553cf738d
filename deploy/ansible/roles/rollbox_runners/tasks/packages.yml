---
- name: Refresh the package lists
  ansible.builtin.apt:
    update_cache: true
    cache_valid_time: 3600
    lock_timeout: 600
  changed_when: false

- name: Install what rollbox needs
  ansible.builtin.apt:
    name: [ca-certificates, e2fsprogs, git, nftables, python3-venv, slirp4netns, sudo]
    install_recommends: false
    # A fresh cloud machine runs its first upgrades for minutes.
    lock_timeout: 600
