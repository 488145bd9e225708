apiVersion: v2
name: keelkv
description: A cluster compatible with Redis that forms and heals itself
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
