---
- name: Refuse what cannot work, before anything changes
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.otherwise }}"
    quiet: true
  loop_control:
    label: "{{ item.about }}"
  loop:
    - about: system
      holds: "{{ ansible_facts.distribution in ['Debian', 'Ubuntu'] }}"
      otherwise: This playbook is for Debian and Ubuntu, not {{ ansible_facts.distribution }}.
    - about: source
      holds: "{{ rollbox_runners_from_git or (rollbox_runners_source.endswith('.whl') and rollbox_runners_source | expanduser is file) }}"
      otherwise: Set rollbox_runners_source to a wheel on this machine, or to git+https://HOST/PATH@TAG.
    - about: app
      holds: "{{ rollbox_runners_app_id | string | length > 0 }}"
      otherwise: Set rollbox_runners_app_id to the id of the GitHub App.
    - about: key
      holds: "{{ rollbox_runners_key | expanduser is file and 'PRIVATE KEY-----' in lookup('ansible.builtin.file', rollbox_runners_key | expanduser) }}"
      otherwise: Set rollbox_runners_key to the PEM file of the App's private key, on this machine.
    - about: owner
      holds: "{{ [rollbox_runners_org, rollbox_runners_repo] | select | length == 1 }}"
      otherwise: Set one of rollbox_runners_org and rollbox_runners_repo.
    - about: runner
      holds: "{{ [rollbox_runners_image, rollbox_runners_archive] | select | length < 2 }}"
      otherwise: Set rollbox_runners_image or rollbox_runners_archive, not both.
    - about: checksum
      holds: "{{ '://' not in rollbox_runners_archive or rollbox_runners_archive_sha256 is match('[0-9a-fA-F]{64}$') }}"
      otherwise: A URL in rollbox_runners_archive needs rollbox_runners_archive_sha256, from the page of that release.
    - about: driver
      holds: "{{ rollbox_runners_driver | string | lower in ['auto', 'true', 'false'] }}"
      otherwise: Set rollbox_runners_driver to auto, true or false.
    - about: admins
      holds: "{{ rollbox_runners_admins is mapping and rollbox_runners_admins | reject('match', '[a-z_][a-z0-9_-]*$') | length == 0 }}"
      otherwise: Write rollbox_runners_admins as a map from user names to lists of public keys.

- name: Refuse a Python that is too old
  ansible.builtin.command:
    argv:
      - "{{ rollbox_runners_python }}"
      - -c
      - >-
        import sys;
        sys.exit("rollbox needs Python 3.11: use Debian 12 or Ubuntu 24.04, or set rollbox_runners_python"
        if sys.version_info < (3, 11) else 0)
  changed_when: false
  check_mode: false

- name: Look whether systemd runs
  ansible.builtin.stat:
    path: /run/systemd/system
  register: rollbox_runners_systemd
