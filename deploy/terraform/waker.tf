# An empty fleet has nothing that could see a dropped script, so S3 tells this function.

data "archive_file" "waker" {
  type             = "zip"
  source_file      = "${path.module}/../../src/rollbox/fleet/waker.py"
  output_path      = "${path.root}/.terraform/${var.name}-waker.zip"
  output_file_mode = "0644"
}

resource "aws_cloudwatch_log_group" "waker" {
  name              = "/aws/lambda/${var.name}-waker"
  retention_in_days = 14
  tags              = local.tags
}

data "aws_iam_policy_document" "waker" {
  statement {
    actions   = ["s3:ListBucket"]
    resources = [local.bucket]

    condition {
      test     = "StringLike"
      variable = "s3:prefix"
      values   = ["queue/*", "fleet/*"]
    }
  }

  statement {
    actions   = ["autoscaling:DescribeAutoScalingGroups"]
    resources = ["*"]
  }

  statement {
    actions   = ["autoscaling:SetDesiredCapacity"]
    resources = [local.group_arn]
  }

  statement {
    actions   = ["logs:CreateLogStream", "logs:PutLogEvents"]
    resources = ["${aws_cloudwatch_log_group.waker.arn}:*"]
  }
}

resource "aws_iam_role" "waker" {
  name_prefix        = "${var.name}-waker-"
  assume_role_policy = data.aws_iam_policy_document.trust["lambda"].json
  tags               = local.tags
}

resource "aws_iam_role_policy" "waker" {
  name   = "waker"
  role   = aws_iam_role.waker.id
  policy = data.aws_iam_policy_document.waker.json
}

resource "aws_lambda_function" "waker" {
  function_name    = "${var.name}-waker"
  role             = aws_iam_role.waker.arn
  runtime          = "python3.13"
  handler          = "waker.handler"
  filename         = data.archive_file.waker.output_path
  source_code_hash = data.archive_file.waker.output_base64sha256
  memory_size      = 256
  timeout          = 60
  tags             = local.tags

  environment {
    variables = {
      BUCKET          = aws_s3_bucket.this.bucket
      GROUP           = aws_autoscaling_group.workers.name
      JOBS_PER_WORKER = var.jobs_per_worker
    }
  }

  depends_on = [aws_iam_role_policy.waker]
}

resource "aws_lambda_permission" "bucket" {
  statement_id   = "bucket"
  function_name  = aws_lambda_function.waker.function_name
  action         = "lambda:InvokeFunction"
  principal      = "s3.amazonaws.com"
  source_arn     = local.bucket
  source_account = local.account
}

resource "aws_s3_bucket_notification" "pending" {
  bucket = aws_s3_bucket.this.id

  lambda_function {
    lambda_function_arn = aws_lambda_function.waker.arn
    events              = ["s3:ObjectCreated:*"]
    filter_prefix       = "queue/pending/"
  }

  depends_on = [aws_lambda_permission.bucket]
}

# For work that no new object announces: a broken worker's, or a job that came as the last worker left.
resource "aws_cloudwatch_event_rule" "waker" {
  name                = "${var.name}-waker"
  schedule_expression = "rate(5 minutes)"
  tags                = local.tags
}

resource "aws_cloudwatch_event_target" "waker" {
  rule = aws_cloudwatch_event_rule.waker.name
  arn  = aws_lambda_function.waker.arn
}

resource "aws_lambda_permission" "schedule" {
  statement_id  = "schedule"
  function_name = aws_lambda_function.waker.function_name
  action        = "lambda:InvokeFunction"
  principal     = "events.amazonaws.com"
  source_arn    = aws_cloudwatch_event_rule.waker.arn
}
