---
- name: Look for an NVIDIA GPU that has no driver
  ansible.builtin.shell: |
    command -v nvidia-smi > /dev/null && exit 0
    for device in /sys/bus/pci/devices/*; do
      case "$(cat "$device/vendor" 2> /dev/null) $(cat "$device/class" 2> /dev/null)" in
        "0x10de 0x03"*) echo "$device" ;;
      esac
    done
  register: rollbox_runners_bare_gpus
  changed_when: false
  check_mode: false

- name: Install the driver
  when: rollbox_runners_driver | string | lower == 'true' or (rollbox_runners_driver == 'auto' and rollbox_runners_bare_gpus.stdout | length > 0)
  block:
    - name: Find Debian's own package sources
      ansible.builtin.find:
        paths: [/etc/apt, /etc/apt/sources.list.d]
        patterns: [sources.list, debian.sources]
      register: rollbox_runners_sources
      when: ansible_facts.distribution == 'Debian'

    - name: Add the components in which Debian keeps it
      ansible.builtin.replace:
        path: "{{ item.0 }}"
        regexp: ^(?!.*[ ]{{ item.1 }}(?:[ ]|$))((?:deb[ ].*|Components:.*)[ ]main)(?=[ ]|$)
        replace: \1 {{ item.1 }}
      loop: "{{ rollbox_runners_sources.files | default([]) | map(attribute='path') | product(['non-free-firmware', 'non-free', 'contrib']) }}"
      register: rollbox_runners_components

    - name: Install the driver's packages
      ansible.builtin.apt:
        name: "{{ rollbox_runners_driver_packages }}"
        update_cache: "{{ rollbox_runners_components is changed }}"
        install_recommends: false
        lock_timeout: 600
      register: rollbox_runners_new_driver

    - name: Load it
      ansible.builtin.command: nvidia-smi --list-gpus
      register: rollbox_runners_loaded
      changed_when: false
      failed_when: false
      when: rollbox_runners_booted

    # nouveau holds the GPU until a boot. A host whose driver was there before may have jobs, and is left alone.
    - name: Reboot into it
      ansible.builtin.reboot:
        reboot_timeout: 1800
      when:
        - rollbox_runners_new_driver is changed
        - rollbox_runners_loaded.rc | default(0) != 0
        - rollbox_runners_reboot | bool

    - name: Check that it sees the GPUs
      ansible.builtin.command: nvidia-smi --list-gpus
      changed_when: false
      when: rollbox_runners_booted
