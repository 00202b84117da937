"""The processes that run jobs: a supervisor, a runner a device, its warm process, the job."""
