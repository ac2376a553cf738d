"""The `oci` back end: any OCI runtime by name, with the guest agent as its container's first process."""
