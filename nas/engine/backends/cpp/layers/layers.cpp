// The entry points, which convolving.py and activating.py call.
#include "activation.h"
#include "convolution.h"
#ifndef BFLOAT16
#include "winograd.h"
#endif

extern "C" {

Index panel_width() { return PANEL; }

void convolve(
    const Convolution* shape, const Real* x, const Element* weight, Index is_reversed, void* scratch, Element* y) {
  shape->arrange(weight, is_reversed, static_cast<Element*>(scratch));
  shape->apply(x, static_cast<const Real*>(scratch), y);
}

void weight_gradient(const Convolution* shape, const Element* x, const Element* slopes, Real* sums, Real* scratch,
                     Index packs) {
  shape->weight_gradient(x, slopes, sums, scratch, packs);
}

#ifndef BFLOAT16
Index winograd_words(const Convolution* shape) {
  return weights_words(*shape) + shape->threads * threads_words(*shape);
}

void winograd_convolve(const Convolution* shape, const Real* x, const Real* weight, Index is_reversed, Real* arranged,
                       Real* y, Real* scratch) {
  shape->arrange(weight, is_reversed, arranged);
  shape->kernel == 3 ? Winograd<3>{*shape}.apply(x, arranged, scratch, y)
                     : Winograd<5>{*shape}.apply(x, arranged, scratch, y);
}

void winograd_gradient(const Convolution* shape, const Real* x, const Real* slopes, Real* sums, Real* scratch) {
  shape->kernel == 3 ? Winograd<3>{*shape}.weight_gradient(x, slopes, sums, scratch)
                     : Winograd<5>{*shape}.weight_gradient(x, slopes, sums, scratch);
}
#endif

void pool(const Activation* shape, const Element* x, Element* maxima, Element* corners, Real* sums) {
  shape->pool(x, maxima, corners, sums);
}

void activate(const Activation* shape, const Element* z, const Real* factors, Element* y) {
  shape->activate(z, factors, y);
}

void through_gelu(const Activation* shape, const Element* upstream, const Element* z, const Real* factors,
                  Element* slopes, Real* sums) {
  shape->through_gelu(upstream, z, factors, slopes, sums);
}

void through_norm(const Activation* shape, const Element* slopes, const Element* z, const Element* corners,
                  const Real* factors, const Real* through_statistics, Element* gradient) {
  shape->through_norm(slopes, z, corners, factors, through_statistics, gradient);
}
}
