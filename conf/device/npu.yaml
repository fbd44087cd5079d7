# A Huawei Ascend NPU, through torch_npu.
backend: npu
