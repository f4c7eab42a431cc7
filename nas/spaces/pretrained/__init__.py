"""Pretrained networks from timm."""
