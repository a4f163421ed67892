"""AdmissionReview handlers. They do no I/O except through the caller's `Lister`."""
