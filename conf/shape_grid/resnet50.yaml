# 96 by 320 at batch 1 to 3, most often 1.
batch: {min: 1, opt: 1, max: 3}
axes:
  height: 96
  width: 320
