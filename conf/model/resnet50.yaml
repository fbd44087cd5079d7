# Microsoft's ResNet-50 with its real weights. model.id names a folder instead.
id: microsoft/resnet-50
