"""The environment variables that turn on our code inside a program. Each holds its feature's settings."""

RECORD_VARIABLE = "ACCEL_RUNNER_RECORD"
BUILD_VARIABLE = "ACCEL_RUNNER_BUILD"
EXEC_VARIABLE = "ACCEL_RUNNER_EXEC"
BYTECODE_VARIABLE = "ACCEL_RUNNER_BYTECODE"
USERS_MODULES_VARIABLE = "ACCEL_RUNNER_USERS_MODULES"
# The runner gives the first to each rank's first process, and that gives the second to its descendants.
PROFILE_PLAN_VARIABLE = "ACCEL_RUNNER_CAPTURE"
PROFILE_VARIABLE = "ACCEL_RUNNER_PROFILE"
