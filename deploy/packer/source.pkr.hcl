packer {
  required_version = ">= 1.9"

  required_plugins {
    amazon = {
      source  = "github.com/hashicorp/amazon"
      version = "~> 1.3"
    }
  }
}

source "amazon-ebs" "rollbox" {
  region        = var.region
  instance_type = local.builder_type
  subnet_id     = var.subnet_id

  ami_name        = "rollbox-${var.architecture}-${formatdate("YYYYMMDD-hhmmss", timestamp())}"
  ami_description = "Debian 13 with rollbox and Firecracker"
  ena_support     = true
  imds_support    = "v2.0"
  tags            = { Project = "rollbox" }
  run_tags        = { Project = "rollbox", Name = "rollbox-image-builder" }

  source_ami_filter {
    # Debian's own account.
    owners      = ["136693071363"]
    most_recent = true
    filters = {
      name                = "debian-13-${local.debian_architecture}-2*"
      root-device-type    = "ebs"
      virtualization-type = "hvm"
    }
  }

  launch_block_device_mappings {
    device_name           = "/dev/xvda"
    volume_size           = var.volume_gib
    volume_type           = "gp3"
    encrypted             = true
    delete_on_termination = true
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  associate_public_ip_address               = true
  temporary_security_group_source_public_ip = true
  temporary_key_pair_type                   = "ed25519"
  ssh_username                              = "admin"
  ssh_clear_authorized_keys                 = true

  # Metal takes many minutes to start, and to stop.
  ssh_timeout = "30m"
  aws_polling {
    delay_seconds = 15
    max_attempts  = 240
  }
}
