---
- name: Check the variables and the machine
  ansible.builtin.import_tasks: check.yml

- name: Install packages
  ansible.builtin.import_tasks: packages.yml

- name: Install the GPU driver
  ansible.builtin.import_tasks: driver.yml

- name: Let the admins in
  ansible.builtin.import_tasks: admins.yml

- name: Install rollbox
  ansible.builtin.import_tasks: rollbox.yml

- name: Install the Actions runner
  ansible.builtin.include_tasks: "{{ 'archive.yml' if rollbox_runners_archive else 'image.yml' }}"

- name: Run the service
  ansible.builtin.import_tasks: service.yml
