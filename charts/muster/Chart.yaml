apiVersion: v2
name: muster
description: An admission webhook that groups pods and starts gangs all-or-nothing, in order
type: application
version: 0.1.0
appVersion: 0.1.0
# Scheduling gates and webhook match conditions are both stable from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [admission-webhook, batch, gang-scheduling]
