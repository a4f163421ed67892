"""`make e2e`: the chart and the image on real kubelets, isolated in Linux namespaces."""
