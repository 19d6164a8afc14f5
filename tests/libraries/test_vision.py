"""torchvision's Mask R-CNN, and timm's training step."""

import pytest
import torch
from switched import assert_trains_as_under_ddp, on_two_ranks, switched
from torch.nn.parallel import DistributedDataParallel
from training import data, mean_over_ranks
from training_cases import assert_same, rank, sgd


def mask_rcnn(seed):
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    torch.manual_seed(seed)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=0)
    few = {"box_batch_size_per_image": 8, "rpn_post_nms_top_n_train": 16}
    return MaskRCNN(backbone, num_classes=3, min_size=64, max_size=64, **few)


def detection_loss(model, rank, step):
    torch.manual_seed(2 * step + rank)  # The model samples its proposals.
    boxes = torch.tensor([[8.0, 8, 40, 48], [20, 4, 60, 30]])[: 1 + rank]
    masks = (torch.rand(len(boxes), 64, 64) > 0.5).byte()
    target = {"boxes": boxes, "labels": torch.arange(1, len(boxes) + 1), "masks": masks}
    return sum(model([torch.rand(3, 64, 64)], [target]).values())


def train_detector(alone=False, thaws=False):
    model = mask_rcnn(0 if alone else rank())
    wrapper = model if alone else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    for step in range(3):
        model.backbone.body.layer4.requires_grad_(thaws and step > 0)
        optimizer.zero_grad()
        for own in range(2) if alone else [rank()]:
            (detection_loss(wrapper, own, step) / (1 + alone)).backward()
        optimizer.step()
    return model


@on_two_ranks
def test_mask_rcnn_with_a_frozen_backbone_trains_as_under_ddp():
    assert_trains_as_under_ddp(train_detector)


@on_two_ranks
def test_mask_rcnn_whose_backbone_thaws_trains_as_in_one_process_where_ddp_does_not():
    expected = train_detector(alone=True, thaws=True)
    with switched():
        assert_same(train_detector(thaws=True), expected, atol=1e-7, rtol=1e-5)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(train_detector(thaws=True), expected, atol=1e-7, rtol=1e-5)


def images(rank, step):
    return data(rank, step, shape=(4, 3, 32, 32)), (torch.arange(4) + rank + step) % 5


@on_two_ranks
def test_timms_step_gives_the_weights_the_average_and_the_statistics_of_ddp():
    """With accumulation, and BatchNorm statistics averaged after each epoch, as in its train.py."""
    import timm.optim
    import timm.task

    def train():
        torch.manual_seed(rank())
        model = timm.create_model("resnet10t", num_classes=5, drop_path_rate=0.1)
        task = timm.task.ClassificationTask(model, torch.nn.CrossEntropyLoss())
        optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=1e-4)
        average = task.setup_ema(decay=0.5)
        task.prepare_distributed()
        for epoch in range(2):
            for step in range(2):
                with task.no_sync():
                    task(*images(rank(), 2 * step))["loss"].backward()
                task(*images(rank(), 2 * step + 1))["loss"].backward()
                timm.utils.dispatch_clip_grad(task.get_clip_parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                task.update_ema(step=2 * epoch + step + 1)
            timm.utils.distribute_bn(model, 2, reduce=True)
        return torch.nn.ModuleList([model, average])

    assert_trains_as_under_ddp(train)


@on_two_ranks
def test_a_timm_model_with_unused_layers_trains_as_in_one_process():
    import timm.optim
    import timm.task

    def train(alone):
        torch.manual_seed(0 if alone else rank())
        model = timm.create_model("test_vit", num_classes=5, img_size=32)
        model.spare_head = torch.nn.Linear(4, 4)
        model.set_grad_checkpointing()
        task = timm.task.ClassificationTask(model, torch.nn.CrossEntropyLoss())
        optimizer = sgd(model)
        if not alone:
            task.prepare_distributed()
        for step in range(3):
            optimizer.zero_grad()

            def loss(own, step=step):
                return task(*images(own, step))["loss"]

            (mean_over_ranks(loss) if alone else loss(rank())).backward()
            optimizer.step()
        return model

    with switched():
        assert_same(train(alone=False), train(alone=True))
