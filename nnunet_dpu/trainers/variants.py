"""The trainers that `nnUNetv2_train -tr` can name."""

from nnunet_dpu.trainers.base import DPUTrainer


class nnUNetTrainerDPU(DPUTrainer):
    """DPU-Net, with no teacher."""

    defaults = {"network": "dpu"}


class nnUNetTrainerDPUFast(DPUTrainer):
    """DPU-Net Fast, with no teacher."""

    defaults = {"network": "fast"}


class nnUNetTrainerDPUMAVKD(DPUTrainer):
    """DPU-Net, distilled with MAVKD."""

    defaults = {"network": "dpu", "method": "mavkd"}


class nnUNetTrainerDPUFastMAVKD(DPUTrainer):
    """DPU-Net Fast, distilled with MAVKD."""

    defaults = {"network": "fast", "method": "mavkd"}


class nnUNetTrainerDPUKD(DPUTrainer):
    """DPU-Net, distilled with KD."""

    defaults = {"network": "dpu", "method": "kd"}


class nnUNetTrainerDPUMSKD(DPUTrainer):
    """DPU-Net, distilled with MSKD."""

    defaults = {"network": "dpu", "method": "mskd"}


class nnUNetTrainerDPUFNKD(DPUTrainer):
    """DPU-Net, distilled with FNKD."""

    defaults = {"network": "dpu", "method": "fnkd"}


class nnUNetTrainerDPUSPKD(DPUTrainer):
    """DPU-Net, distilled with SPKD."""

    defaults = {"network": "dpu", "method": "spkd"}


class nnUNetTrainerDPUAKD(DPUTrainer):
    """DPU-Net, distilled with AKD."""

    defaults = {"network": "dpu", "method": "akd"}


class nnUNetTrainerDPUNetA(DPUTrainer):
    """DPU-Net without its residual branch."""

    defaults = {"network": "dpu_a"}


class nnUNetTrainerPocketUNet(DPUTrainer):
    """DPU-Net without its residual and dilated branches."""

    defaults = {"network": "pocket"}


class nnUNetTrainerMobileNetV1(DPUTrainer):
    """A MobileNetV1 encoder under a light decoder; 2D."""

    defaults = {"network": "mobilenetv1"}


class nnUNetTrainerMobileNetV2(DPUTrainer):
    """A MobileNetV2 encoder under a light decoder; 2D."""

    defaults = {"network": "mobilenetv2"}


class nnUNetTrainerESPNet(DPUTrainer):
    """A U-Net of ESP blocks; 2D."""

    defaults = {"network": "espnet"}
