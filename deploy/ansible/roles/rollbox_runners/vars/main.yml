---
rollbox_runners_known_drivers:
  Ubuntu:
    - linux-headers-{{ ansible_facts.kernel | regex_replace('^[\d.]+-\d+-', '') }}
    - linux-headers-{{ ansible_facts.kernel }}
    - nvidia-headless-580-server-open
    - nvidia-utils-580-server
  Debian:
    - linux-headers-{{ ansible_facts.kernel }}
    - nvidia-kernel-dkms
    - nvidia-smi
    - libcuda1
    - nvidia-persistenced
    - nvidia-cuda-mps

rollbox_runners_from_git: "{{ rollbox_runners_source.startswith('git+') }}"
rollbox_runners_builds_image: "{{ not rollbox_runners_image and not rollbox_runners_archive }}"
rollbox_runners_image_folder: "{{ role_path }}/../../../runner-image"
# While an image is being baked, systemd is installed and does not run.
rollbox_runners_booted: "{{ rollbox_runners_systemd.stat.exists }}"
