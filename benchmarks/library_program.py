"""Ordinary programs of ten libraries, each used as its README shows. They know nothing of accel-runner.

python benchmarks/library_program.py NAME SEED REQUESTS

Only timm and bert-score download weights. The others have random ones.
"""

import json
import sys
import time

import torch


def timm_resnet():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return lambda: model(torch.rand(1, 3, 224, 224))


def segmentation():
    import segmentation_models_pytorch as smp

    model = smp.Unet("mobilenet_v2", encoder_weights=None, classes=3).eval()
    return lambda: model(torch.rand(1, 3, 256, 32 * int(torch.randint(6, 10, ()))))


def open_clip_images():
    import open_clip

    model = open_clip.create_model("ViT-S-32").eval()
    return lambda: model.encode_image(torch.rand(1, 3, 224, 224))


def vit():
    from vit_pytorch import ViT

    model = ViT(image_size=256, patch_size=32, num_classes=1000, dim=512, depth=6, heads=8, mlp_dim=1024).eval()
    return lambda: model(torch.randn(1, 3, 256, 256))


def x_transformers_encoder():
    from x_transformers import Encoder, TransformerWrapper

    layers = Encoder(dim=256, depth=6, heads=4)
    model = TransformerWrapper(num_tokens=2000, max_seq_len=256, attn_layers=layers).eval()
    return lambda: model(torch.randint(0, 2000, (1, int(torch.randint(20, 100, ())))))


def monai_volumes():
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    model = UNet(3, 1, 2, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2).eval()
    return lambda: sliding_window_inference(torch.rand(1, 1, 32, 32, 48), (32, 32, 32), 1, model)


def kornia_descriptors():
    from kornia.feature import HardNet

    model = HardNet(pretrained=False).eval()
    return lambda: model(torch.rand(int(torch.randint(50, 100, ())), 1, 32, 32))


def graph_network():
    from torch_geometric.nn import GCN

    model = GCN(64, 128, num_layers=3, out_channels=7).eval()

    def request():
        nodes = int(torch.randint(2000, 4000, ()))
        return model(torch.randn(nodes, 64), torch.randint(0, nodes, (2, 5 * nodes)))

    return request


def policy():
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    return lambda: torch.tensor([int(agent.predict(torch.randn(4).numpy(), deterministic=True)[0]) for _ in range(100)])


def bert_scores():
    from bert_score import BERTScorer

    scorer = BERTScorer(model_type="distilbert-base-uncased")
    words = ["the", "river", "city", "bought", "old", "market", "winter", "report", "said", "music"]

    def text():
        return " ".join(words[index] for index in torch.randint(0, len(words), (int(torch.randint(5, 20, ())),)))

    return lambda: scorer.score([text()], [text()])[2]


PROGRAMS = {
    "timm": timm_resnet,
    "segmentation_models_pytorch": segmentation,
    "open_clip": open_clip_images,
    "vit_pytorch": vit,
    "x_transformers": x_transformers_encoder,
    "monai": monai_volumes,
    "kornia": kornia_descriptors,
    "torch_geometric": graph_network,
    "stable_baselines3": policy,
    "bert_score": bert_scores,
}

if __name__ == "__main__":
    name, seed, requests = sys.argv[1:]
    torch.manual_seed(0)
    request = PROGRAMS[name]()
    torch.manual_seed(int(seed))
    answers = []
    with torch.no_grad():
        for number in range(int(requests)):
            # The last quarter of the requests counts as steady work.
            if number == int(requests) * 3 // 4:
                started = time.perf_counter()
            answers.append(float(request().float().abs().mean()))
    print(json.dumps({"steady_s": time.perf_counter() - started, "answers": answers}))
