"""The manifests' template. It is installed as `launch.k8s`."""
