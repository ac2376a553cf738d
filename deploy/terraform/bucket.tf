locals {
  bucket    = aws_s3_bucket.this.arn
  queue     = "s3://${aws_s3_bucket.this.bucket}"
  has_wheel = !startswith(var.rollbox_source, "git+")
}

resource "aws_s3_bucket" "this" {
  bucket_prefix = "${var.name}-"
  force_destroy = var.destroy_results
  tags          = local.tags
}

resource "aws_s3_bucket_public_access_block" "this" {
  bucket                  = aws_s3_bucket.this.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_s3_bucket_ownership_controls" "this" {
  bucket = aws_s3_bucket.this.id

  rule {
    object_ownership = "BucketOwnerEnforced"
  }
}

# S3's own keys, since another account cannot read what AWS's managed KMS key has encrypted.
resource "aws_s3_bucket_server_side_encryption_configuration" "this" {
  bucket = aws_s3_bucket.this.id

  rule {
    apply_server_side_encryption_by_default {
      sse_algorithm = "AES256"
    }
  }
}

# A worker that dies while it uploads leaves parts that no listing shows, and that are billed.
resource "aws_s3_bucket_lifecycle_configuration" "this" {
  bucket = aws_s3_bucket.this.id

  rule {
    id     = "unfinished-uploads"
    status = "Enabled"
    filter {}

    abort_incomplete_multipart_upload {
      days_after_initiation = 3
    }
  }
}

data "aws_iam_policy_document" "bucket" {
  statement {
    sid       = "OnlyTls"
    effect    = "Deny"
    actions   = ["s3:*"]
    resources = [local.bucket, "${local.bucket}/*"]

    principals {
      type        = "*"
      identifiers = ["*"]
    }

    condition {
      test     = "Bool"
      variable = "aws:SecureTransport"
      values   = ["false"]
    }
  }

  dynamic "statement" {
    for_each = length(var.collaborators) > 0 ? [1] : []

    content {
      sid       = "CollaboratorsRead"
      actions   = ["s3:GetObject"]
      resources = ["${local.bucket}/runs/*", "${local.bucket}/datasets/*"]

      principals {
        type        = "AWS"
        identifiers = var.collaborators
      }
    }
  }

  dynamic "statement" {
    for_each = length(var.collaborators) > 0 ? [1] : []

    content {
      sid       = "CollaboratorsList"
      actions   = ["s3:ListBucket"]
      resources = [local.bucket]

      principals {
        type        = "AWS"
        identifiers = var.collaborators
      }

      condition {
        test     = "StringLike"
        variable = "s3:prefix"
        values   = ["runs/*", "datasets/*"]
      }
    }
  }
}

resource "aws_s3_bucket_policy" "this" {
  bucket = aws_s3_bucket.this.id
  policy = data.aws_iam_policy_document.bucket.json

  # After the objects, so that the module also applies against an emulator that has no TLS.
  depends_on = [aws_s3_bucket_public_access_block.this, aws_s3_object.link, aws_s3_object.wheel]
}

# How workers and the `rollbox` commands find the group.
resource "aws_s3_object" "link" {
  bucket       = aws_s3_bucket.this.id
  key          = "fleet/group.json"
  content_type = "application/json"
  content = jsonencode({
    version         = 1
    group           = local.group_name
    region          = local.region
    jobs_per_worker = var.jobs_per_worker
  })
}

resource "aws_s3_object" "wheel" {
  count       = local.has_wheel ? 1 : 0
  bucket      = aws_s3_bucket.this.id
  key         = "boot/${basename(var.rollbox_source)}"
  source      = pathexpand(var.rollbox_source)
  source_hash = filesha256(pathexpand(var.rollbox_source))
}
