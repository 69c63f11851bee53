apiVersion: v2
name: triptych
description: An inference server for vision-language and speech models
type: application
version: 0.2.0
appVersion: 0.2.0
# The first with the sleep hook on by default.
kubeVersion: ">=1.30.0-0"
