"""Puts the Helm chart through faults on a real Kubernetes, with the standard library, kubectl and helm."""
