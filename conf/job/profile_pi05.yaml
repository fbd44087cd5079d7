# @package _global_
# Profile LeRobot's PI05 training on Ascend NPUs.
#   python -m runner job=profile_pi05 profile.project_dir=lerobot
defaults:
  - override /device: npu

stage: profile
profile:
  trainer: lerobot
  project_dir: ../lerobot
  script: src/lerobot/scripts/lerobot_train_profiling.py
  config: pi05
  nproc: 8
  variable_prefix: LEROBOT_PROFILE
  env:
    PYTORCH_NPU_ALLOC_CONF: expandable_segments:True
    ACLNN_CACHE_LIMIT: "100000"
    HOST_CACHE_CAPACITY: "20"
    PYTHONUNBUFFERED: "1"
    TOKENIZERS_PARALLELISM: "false"
    # Your own value of each of these wins.
    PI05_FUSE_PALIGEMMA_QKV: ${oc.env:PI05_FUSE_PALIGEMMA_QKV,1}
    PI05_USE_NPU_FUSION_ATTENTION: ${oc.env:PI05_USE_NPU_FUSION_ATTENTION,1}
    PI05_USE_NPU_GROUPED_GEMMA_INPROJ: ${oc.env:PI05_USE_NPU_GROUPED_GEMMA_INPROJ,1}
    PI05_DISABLE_OUTER_TRAIN_SUFFIX_CHECKPOINT: ${oc.env:PI05_DISABLE_OUTER_TRAIN_SUFFIX_CHECKPOINT,0}
    LEROBOT_DDP_FIND_UNUSED_PARAMETERS: ${oc.env:LEROBOT_DDP_FIND_UNUSED_PARAMETERS,auto}
    LEROBOT_DDP_STATIC_GRAPH: ${oc.env:LEROBOT_DDP_STATIC_GRAPH,auto}
    LEROBOT_DDP_GRADIENT_AS_BUCKET_VIEW: ${oc.env:LEROBOT_DDP_GRADIENT_AS_BUCKET_VIEW,auto}
