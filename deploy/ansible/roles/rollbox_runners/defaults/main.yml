---
# A wheel on this machine, or git+https://HOST/PATH@TAG. The same URL is never installed twice, so pin it.
rollbox_runners_source: ""
rollbox_runners_python: python3

# The GitHub App. Its key is a PEM file on this machine, which may be encrypted with ansible-vault.
rollbox_runners_github_url: https://github.com
rollbox_runners_app_id: ""
rollbox_runners_key: ""
# One of these two. A repository is OWNER/NAME.
rollbox_runners_org: ""
rollbox_runners_repo: ""

# Other flags of `rollbox runners`, such as {slots: 4, labels: [a100, nightly], disk: 200GiB}.
rollbox_runners_options: {}
# Settings of rollbox, such as {disk_dir: /mnt/nvme, registry_mirrors: [mirror.example.com]}.
rollbox_runners_settings: {}

# With neither of these, the host builds deploy/runner-image.
# An image to pull:
rollbox_runners_image: ""
# Or GitHub's actions-runner-*.tar.gz, on this machine or at a URL. Jobs then see the host's own programs.
rollbox_runners_archive: ""
rollbox_runners_archive_sha256: ""

# Whether jobs on the host's own programs get Docker. An image brings its own.
rollbox_runners_docker: true

# `auto` installs the driver where there is an NVIDIA GPU and no nvidia-smi. Or true, or false.
rollbox_runners_driver: auto
rollbox_runners_driver_packages: "{{ rollbox_runners_known_drivers[ansible_facts.distribution] }}"
# Whether to reboot if the new driver does not load without.
rollbox_runners_reboot: true

# People who may log in and use sudo, as {NAME: [PUBLIC KEY, ...]}. Slots need no account.
rollbox_runners_admins: {}
