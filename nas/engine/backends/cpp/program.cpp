// The library's entry points, which graph.py calls.
#include "backward.h"
#include "forward.h"
#include "inference.h"

extern "C" {

Graph* create_graph(Index inputs, const StateSpec* states, Index state_count, const StageSpec* stages,
                    Index stage_count, const Sink* sinks) {
  return new Graph(inputs, states, state_count, stages, stage_count, sinks);
}

void destroy_graph(Graph* graph) { delete graph; }

Index saved_size(const Graph* graph, Index images) { return Pass::saved_size(*graph, images); }
Index scratch_size(const Graph* graph, Index images) { return Backward::scratch_size(*graph, images); }

void infer(const Graph* graph, const Call* call) { Inference(*graph, *call).run(); }
void forward(const Graph* graph, const Call* call) { Forward(*graph, *call).run(); }
void backward(const Graph* graph, const Call* call) { Backward(*graph, *call).run(); }
}
