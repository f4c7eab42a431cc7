"""A user's module, as `plugins` would name it."""

from torch import nn

import nas


def _line(channels, stride, context, size):
    padding = (size[0] // 2, size[1] // 2)
    return nn.Sequential(
        nn.ReLU(), nn.Conv2d(channels, channels, size, stride, padding, bias=False), context.norm(channels)
    )


@nas.register_op("across")
def across(channels, stride, context):
    return _line(channels, stride, context, (1, 7))


@nas.register_op("down")
def down(channels, stride, context):
    return _line(channels, stride, context, (7, 1))


@nas.register_op("forgets_stride")
def forgets_stride(channels, stride, context):
    return nn.Conv2d(channels, channels, 1)


@nas.register_method("favour")
class Favour(nas.Method):
    column: int = 0

    def scores(self, scores, alpha):
        scores = scores.clone()
        scores[..., self.column] += 1
        return scores

    def review(self, search):
        return {"alpha_norm": search.alpha.norm()}
