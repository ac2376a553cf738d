build {
  sources = ["source.amazon-ebs.rollbox"]

  provisioner "shell" {
    inline = ["mkdir /tmp/rollbox-build"]
  }

  provisioner "file" {
    sources     = concat(local.wheels, ["${path.root}/../systemd/rollbox.service"])
    destination = "/tmp/rollbox-build/"
  }

  provisioner "shell" {
    script          = "${path.root}/provision.sh"
    execute_command = "sudo -H env {{ .Vars }} bash {{ .Path }}"
    env = {
      SOURCE             = length(local.wheels) > 0 ? "/tmp/rollbox-build/${basename(var.rollbox)}" : var.rollbox
      IMAGES             = join(" ", var.images)
      FIRECRACKER_SHA256 = var.firecracker_sha256
    }
  }

  post-processor "manifest" {
    output = "ami.json"
  }
}
