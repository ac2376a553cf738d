variable "rollbox" {
  type        = string
  description = "What to install: the path of a wheel, or git+https://HOST/PATH@COMMIT."

  validation {
    condition     = can(regex("^git\\+https://[^@\\s]+(@\\S+)?$", var.rollbox)) || can(regex("\\.whl$", var.rollbox))
    error_message = "Give the path of a wheel, or git+https://HOST/PATH@COMMIT."
  }

  validation {
    condition     = !can(regex("://[^/]*@", var.rollbox))
    error_message = "A password in the URL would stay in the image. For a private repository, give a wheel."
  }
}

variable "region" {
  type    = string
  default = env("AWS_REGION")
}

variable "architecture" {
  type    = string
  default = "x86_64"

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "The architecture is x86_64 or arm64."
  }
}

variable "images" {
  type        = list(string)
  default     = []
  description = "OCI images to pull and convert, beside `host`."
}

variable "builder_type" {
  type        = string
  default     = ""
  description = "By default a metal type. One without KVM costs less, and leaves converting the images to their first use."
}

variable "subnet_id" {
  type        = string
  default     = ""
  description = "A public subnet. By default, one of the default VPC's."
}

variable "volume_gib" {
  type    = number
  default = 40
}

variable "firecracker_sha256" {
  type        = string
  default     = ""
  description = "The digest that Firecracker's release archive must have."
}

locals {
  debian_architecture = var.architecture == "arm64" ? "arm64" : "amd64"
  builder_type        = coalesce(var.builder_type, var.architecture == "arm64" ? "c7g.metal" : "c7i.metal-24xl")
  wheels              = substr(var.rollbox, 0, 4) == "git+" ? [] : [var.rollbox]
}
