output "queue" {
  description = "For --queue and ROLLBOX_QUEUE."
  value       = local.queue
}

output "group" {
  description = "The Auto Scaling group."
  value       = aws_autoscaling_group.workers.name
}

output "secrets" {
  description = "A job's secret NAME is the SSM parameter of that name under this path."
  value       = local.secrets
}

output "worker_role" {
  description = "The ARN that a dataset's bucket in another account must allow, as it must job_role."
  value       = aws_iam_role.worker.arn
}

output "job_role" {
  description = "The role that jobs get, narrowed to each."
  value       = aws_iam_role.job.arn
}

output "researcher_policy" {
  description = "An IAM policy for those who submit jobs."
  value       = data.aws_iam_policy_document.researcher.json
}
