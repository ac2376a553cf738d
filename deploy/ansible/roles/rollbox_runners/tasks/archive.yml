---
- name: Look for Docker
  ansible.builtin.shell: command -v dockerd || true
  register: rollbox_runners_dockerd
  changed_when: false
  check_mode: false

# Only where there is none, since docker.io would push Docker's own packages out.
- name: Install Docker for the jobs
  ansible.builtin.apt:
    name: "{{ ['docker.io', 'iptables'] + (['docker-cli'] if rollbox_runners_split_docker else []) }}"
    install_recommends: false
    lock_timeout: 600
  vars:
    rollbox_runners_split_docker: "{{ ansible_facts.distribution == 'Debian' and ansible_facts.distribution_release != 'bookworm' }}"
  when: rollbox_runners_docker | bool and rollbox_runners_dockerd.stdout | length == 0

# ICU's library has its version in its name, which differs by release. This package depends on the right one.
- name: Install what the runner needs
  ansible.builtin.apt:
    name: [libicu-dev, libkrb5-3]
    install_recommends: false
    lock_timeout: 600

- name: Make the folder for its archive
  ansible.builtin.file:
    path: /opt/actions-runner
    state: directory
    mode: "0755"

- name: Download the runner
  ansible.builtin.get_url:
    url: "{{ rollbox_runners_archive }}"
    checksum: sha256:{{ rollbox_runners_archive_sha256 }}
    dest: /opt/actions-runner/runner.tar.gz
    mode: "0644"
  when: "'://' in rollbox_runners_archive"

- name: Copy the runner
  ansible.builtin.copy:
    src: "{{ rollbox_runners_archive | expanduser }}"
    dest: /opt/actions-runner/runner.tar.gz
    mode: "0644"
  when: "'://' not in rollbox_runners_archive"

- name: Hash the runner
  ansible.builtin.stat:
    path: /opt/actions-runner/runner.tar.gz
    checksum_algorithm: sha256
  register: rollbox_runners_tarball

- name: Name its folder
  ansible.builtin.set_fact:
    rollbox_runners_chosen:
      runner_dir: /opt/actions-runner/{{ rollbox_runners_tarball.stat.checksum | default('new') | truncate(12, true, '', 0) }}

# Beside the version that running jobs have, and whole or not at all.
- name: Unpack the runner # noqa: command-instead-of-module
  ansible.builtin.shell:
    cmd: >-
      rm -rf partial && mkdir -m 755 partial && tar -xzf runner.tar.gz -C partial --no-same-owner
      && ls partial/run.sh && mv -T partial {{ rollbox_runners_chosen.runner_dir }}
    chdir: /opt/actions-runner
    creates: "{{ rollbox_runners_chosen.runner_dir }}"
