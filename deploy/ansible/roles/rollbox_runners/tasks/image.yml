---
- name: Copy the runner image's sources
  ansible.builtin.copy:
    src: "{{ rollbox_runners_image_folder }}/"
    dest: /opt/rollbox/runner-image/
    mode: preserve
  register: rollbox_runners_context
  when: rollbox_runners_builds_image

- name: Name the image
  ansible.builtin.set_fact:
    rollbox_runners_chosen:
      image: "{{ rollbox_runners_image or 'rollbox-runner' }}"

- name: Build the runner image
  ansible.builtin.command: /usr/local/bin/rollbox image build --json -t rollbox-runner /opt/rollbox/runner-image
  register: rollbox_runners_built
  changed_when: rollbox_runners_context is changed
  when: rollbox_runners_builds_image
