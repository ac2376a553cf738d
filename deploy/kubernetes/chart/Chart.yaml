apiVersion: v2
name: rollbox
description: Fresh, isolated sandboxes, served from each node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
