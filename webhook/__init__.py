"""An admission webhook that groups pods and starts gangs all-or-nothing, in order."""
