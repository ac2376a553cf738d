---
# Every variable is in roles/rollbox_runners/defaults/main.yml.
runners:
  hosts:
    gpu-1.example.com:
      ansible_user: ubuntu
  vars:
    rollbox_runners_source: ~/rollbox/dist/rollbox-0.1.0-py3-none-any.whl
    rollbox_runners_app_id: 123456
    rollbox_runners_key: ~/keys/github-app.pem
    rollbox_runners_org: example
