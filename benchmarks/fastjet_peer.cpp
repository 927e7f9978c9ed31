// FastJet's best case: a loop over jets that are already PseudoJets.
#include <cmath>
#include <fastjet/ClusterSequence.hh>
#include <vector>

static std::vector<std::vector<fastjet::PseudoJet>> jets;

extern "C" void add_jet(const double *p4, int count) {
  jets.emplace_back();
  for (int i = 0; i < count; ++i, p4 += 4) jets.back().emplace_back(p4[0], p4[1], p4[2], p4[3]);
}

// Clusters each jet once, and writes its tau_1 to tau_max_order at beta = 0.5, 1 and 2.
extern "C" void compute_taus(int max_order, double *out) {
  fastjet::ClusterSequence::set_fastjet_banner_stream(nullptr);
  const fastjet::JetDefinition kt(fastjet::kt_algorithm, 999.0);
  for (const auto &jet : jets) {
    const fastjet::ClusterSequence sequence(jet, kt);
    for (int n = 1; n <= max_order; ++n, out += 3) {
      const auto axes = sequence.exclusive_jets_up_to(n);
      for (const auto &particle : jet) {
        double squared = INFINITY;
        for (const auto &axis : axes) squared = std::min(squared, particle.squared_distance(axis));
        const double pt = particle.pt(), distance = std::sqrt(squared);
        out[0] += pt * std::sqrt(distance), out[1] += pt * distance, out[2] += pt * squared;
      }
    }
  }
}

// Finds the anti-kT jets of each event, and returns their total number.
extern "C" int count_inclusive_jets(double radius, double pt_min) {
  fastjet::ClusterSequence::set_fastjet_banner_stream(nullptr);
  const fastjet::JetDefinition antikt(fastjet::antikt_algorithm, radius);
  int count = 0;
  for (const auto &event : jets)
    count += fastjet::ClusterSequence(event, antikt).inclusive_jets(pt_min).size();
  return count;
}
