# Huawei Ascend 910B.
backend: npu
