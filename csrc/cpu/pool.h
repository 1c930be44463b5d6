// Equations (1) and (3) to (7): the softmax, the gate, and the sum with one share for each token.
//
// Segments are worked on alone and merged for each document in order, so one long document uses every thread, and
// the sums depend neither on the thread count nor on the padding.
#pragma once

#include "gate.h"
#include "score.h"
#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// Pools documents [first, last) in four steps: `exponentiate` each segment's scores, `normalise` them over the
// document, `weigh` each segment's states, and `finish` the document's sum.
template <class S, class T = Wide<S>>
class Pooling {
  const Batch& batch;
  const Encoding& encoding;
  const T* const scores = static_cast<const T*>(encoding.scores);
  T* const attention = static_cast<T*>(encoding.attention);
  T* const summary = static_cast<T*>(encoding.summary);
  S* const output = static_cast<S*>(encoding.output);
  const Index first, documents, first_segment = batch.first_segment[first];
  const Index segments = batch.first_segment[first + documents] - first_segment;
  const Index topics = batch.topics, topic_vectors = ceil_div(topics, lanes<T>);
  const Index width = batch.width, width_vectors = ceil_div(width, lanes<T>);
  // For each segment and topic: the highest score, and the sums of exp(score - highest), plain and times mean(h_j).
  const Scratch<T> max_scores{segments, topic_vectors};
  const Scratch<T> sum_exps{segments, topic_vectors}, weighted_means{segments, topic_vectors};
  const Scratch<T> scales{segments, topic_vectors};  // These turn a segment's exponentials into attention.
  const Scratch<T> partial_outputs{segments, width_vectors};
  const Scratch<T> topic_gates{documents, topic_vectors};  // Under the feature gate these are all 1.
  const Scratch<T> bottlenecks{batch.threads, ceil_div(encoding.gate_dim, lanes<T>)};
  const Scratch<T> totals{batch.threads, width_vectors}, feature_gates{batch.threads, width_vectors};
  const Scratch<T> done{1, ceil_div(documents, lanes<T>)};

 public:
  Pooling(const Batch& batch, Index first, Index last, const Encoding& encoding)
      : batch(batch), encoding(encoding), first(first), documents(last - first) {
    for (Index document = 0; document < documents; ++document) pooled(document) = false;
  }

  // Scores the chunk and pools the documents.
  void run(const Scorer& score, const Chunk& chunk) const {
    // Scoring and pooling go together, unless any document may need any slot, or one thread would be left with both.
    const bool few_tokens = chunk.end - chunk.begin <= Segment::capacity;
    if (!batch.slot_of && !few_tokens) return walk(&score, chunk.begin, chunk.end);
    score.in_parallel(batch, chunk);
    if (!batch.slot_of) walk(nullptr, chunk.begin, chunk.end);
    else if (documents) walk(nullptr, 0, batch.tokens);
  }

 private:
  // Goes through tokens [begin, end), and scores them unless `score` is null. A thread that takes a whole document
  // pools it at once, while the states are in its cache. The other documents are shared out by segment.
  void walk(const Scorer* score, Index begin, Index end) const {
    const Index short_length = max(Segment::capacity, (end - begin) / (2 * batch.threads));
    const auto cut = [&](Index token) {  // This moves a boundary back to the start of a short document.
      if (token == end) return end;
      const Index* start = batch.starts + document_of(batch, token);
      return start[1] - start[0] <= short_length ? max(start[0], begin) : token;
    };
    const int threads = threads_for(batch, end - begin);
    parallel_runs(threads, end - begin, [&](Index from, Index to, int thread) {
      for (Index token = cut(begin + from), last = cut(begin + to); token < last;) {
        const Index document = document_of(batch, token), stop = min(batch.starts[document + 1], last);
        if (document < first + documents && token == batch.starts[document] && stop == batch.starts[document + 1])
          pool_alone(score, document - first, thread);
        else if (score) (*score)(token, stop);
        token = stop;
      }
    });
    for (Index document = 0; document < documents; ++document)
      if (!pooled(document)) return pool_the_rest();
  }

  // From here on, documents and segments are numbered from the first of this call.
  Index segment_at(Index document) const { return batch.first_segment[first + document] - first_segment; }
  T& pooled(Index document) const { return done.scalars(0)[document]; }

  void pool_alone(const Scorer* score, Index document, int thread) const {
    for (Index segment = segment_at(document); segment < segment_at(document + 1); ++segment) {
      if (score) (*score)(batch.segments[first_segment + segment].begin, batch.segments[first_segment + segment].end);
      exponentiate(segment);
    }
    normalise(document, thread);
    // The last segment goes first, since its states are the likeliest to be in cache.
    for (Index segment = segment_at(document + 1); segment-- > segment_at(document);) weigh(segment);
    finish(document, thread);
    pooled(document) = true;
  }

  void pool_the_rest() const {
    const auto by_segment = [&](void (Pooling::*step)(Index) const) {
      parallel_for(batch.threads, 0, segments, [&](Index segment) {
        if (!pooled(batch.segments[first_segment + segment].document - first)) (this->*step)(segment);
      });
    };
    const auto by_document = [&](void (Pooling::*step)(Index, int) const) {
      parallel_runs(batch.threads, documents, [&](Index begin, Index end, int thread) {
        for (Index document = begin; document < end; ++document)
          if (!pooled(document)) (this->*step)(document, thread);
      });
    };
    by_segment(&Pooling::exponentiate);
    by_document(&Pooling::normalise);
    by_segment(&Pooling::weigh);
    by_document(&Pooling::finish);
  }

  void exponentiate(Index segment) const {
    const auto [document, begin, end] = batch.segments[first_segment + segment];
    const T* const score_bias = static_cast<const T*>(encoding.score_bias);
    T means[Segment::capacity], biases[Segment::capacity];
    const T* sources[Segment::capacity];
    T* targets[Segment::capacity];
    for (Index token = begin; token < end; ++token) {
      means[token - begin] = encoding.feature_gate ? 0 : mean(state_of<S>(batch, token), width);
      biases[token - begin] = score_bias ? score_bias[position_of(batch, token)] : 0;
      sources[token - begin] = scores + scores_at(batch, slot_of(batch, token));
      targets[token - begin] = attention + position_of(batch, token) * topics;
    }
    for (Index column = 0; column < topic_vectors; ++column) {
      const Index at = column * lanes<T>, count = topics - at;
      Vec<T> score[Segment::capacity], max_score = splat(lowest<T>), sum_exp{}, weighted_mean{};
      for (Index token = 0; token < end - begin; ++token)
        max_score = max(max_score, score[token] = load(sources[token] + at, count) + biases[token]);
      for (Index token = 0; token < end - begin; ++token) {
        const Vec<T> power = exp_of_negative<T>(score[token] - max_score);
        store(targets[token] + at, power, count);
        sum_exp += power, weighted_mean += power * means[token];
      }
      max_scores[segment][column] = max_score;
      sum_exps[segment][column] = sum_exp;
      weighted_means[segment][column] = weighted_mean;
    }
  }

  void normalise(Index document, int thread) const {
    const Index begin = segment_at(document), end = segment_at(document + 1);
    T* own_summary = encoding.feature_gate ? nullptr : summary + (first + document) * topics;
    for (Index column = 0; column < topic_vectors; ++column) {
      Vec<T> max_score = splat(lowest<T>), sum_exp{}, weighted_mean{};
      for (Index segment = begin; segment < end; ++segment) max_score = max(max_score, max_scores[segment][column]);
      for (Index segment = begin; segment < end; ++segment) {
        const Vec<T> scale = scales[segment][column] = exp_of_negative<T>(max_scores[segment][column] - max_score);
        sum_exp += scale * sum_exps[segment][column], weighted_mean += scale * weighted_means[segment][column];
      }
      sum_exp = max(sum_exp, splat(T(1)));  // It is below 1 only if no token can be attended to.
      for (Index segment = begin; segment < end; ++segment) scales[segment][column] /= sum_exp;
      if (own_summary) store(own_summary + column * lanes<T>, weighted_mean / sum_exp, topics - column * lanes<T>);
      topic_gates[document][column] = splat(T(1));
    }
    if (own_summary) compute_gate(encoding, own_summary, topics, bottlenecks.scalars(thread), topic_gates[document]);
    for (Index lane = topics; lane % lanes<T>; ++lane) topic_gates.scalars(document)[lane] = 0;
  }

  void weigh(Index segment) const {
    const auto [document, begin, end] = batch.segments[first_segment + segment];
    const Vec<T>* const gate = topic_gates[document - first];
    const Vec<T>* const scale = scales[segment];
    T shares[Segment::capacity];
    for (Index token = begin; token < end; ++token) {
      T* row = attention + position_of(batch, token) * topics;
      Vec<T> share{};
      along<T>(topics, [&](Index at, Index count) {
        const Vec<T> alpha = load(row + at, count) * scale[at / lanes<T>];
        store(row + at, alpha, count);
        share += alpha * gate[at / lanes<T>];
      });
      shares[token - begin] = sum<T>(share);
    }

    partial_outputs.clear(segment);
    Index token = begin;
    for (; token + 4 <= end; token += 4)
      add_tokens<4>(partial_outputs.scalars(segment), token, shares + (token - begin));
    for (; token < end; ++token) add_tokens<1>(partial_outputs.scalars(segment), token, shares + (token - begin));
  }

  template <int tokens>
  TAE_INLINE void add_tokens(T* total, Index first_token, const T* shares) const {
    const S* states[tokens];
    for (int token = 0; token < tokens; ++token) states[token] = state_of<S>(batch, first_token + token);
    along<T>(width, [&](Index at, Index count) __attribute__((always_inline)) {
      Vec<T> x = load(total + at, lanes<T>);
      TAE_UNROLL
      for (int token = 0; token < tokens; ++token) x += shares[token] * load(states[token] + at, count);
      store(total + at, x, lanes<T>);
    });
  }

  void finish(Index document, int thread) const {
    Vec<T>* const total = totals[thread];
    totals.clear(thread);
    for (Index segment = segment_at(document); segment < segment_at(document + 1); ++segment)
      for (Index column = 0; column < width_vectors; ++column) total[column] += partial_outputs[segment][column];
    if (encoding.feature_gate) {
      T* own_summary = summary + (first + document) * width;
      along<T>(width, [&](Index at, Index count) { store(own_summary + at, total[at / lanes<T>] / T(topics), count); });
      compute_gate(encoding, own_summary, width, bottlenecks.scalars(thread), feature_gates[thread]);
      for (Index column = 0; column < width_vectors; ++column) total[column] *= feature_gates[thread][column];
    }
    S* row = output + (first + document) * width;
    along<T>(width, [&](Index at, Index count) { store(row + at, total[at / lanes<T>], count); });
  }
};

}  // namespace tae::TAE_INSTRUCTION_SET
