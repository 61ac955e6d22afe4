# The preferred node affinities that the policy gives a pod. docs/scheduling.md explains them.
#
# A term is for pods of `min` to `max` cards, by default 2 and any number. Each entry of `all` is a fact, an operator and
# a value, and N stands for the pod's cards. `ranking.pack: false` leaves out the terms under `pack`.
#
# The scheduler scales the sums so that the best node has 200 points, and takes up to 88 from a node for the CPUs and
# memory in use there. The weights were tuned against that in simulated fleets, under two conditions: they add up to
# about 100, and among the widths 1, 2, 4, 6, 8, 12, 18 and 24, an idle node beats a full one with half its width.
links:
  - {weight: 8, all: [free-width-N Gt 0]}
  - {weight: 7, all: [free-width-N Gt 1]}
  - {weight: 9, all: [free-width-N Gt 3]}
  - {weight: 2, all: [free-width-N Gt 5]}
  - {weight: 9, all: [free-width-N Gt 7]}
  - {weight: 2, all: [free-width-N Gt 11]}
  - {weight: 11, all: [free-width-N Gt 17]}
  - {weight: 18, all: [free-width-N Gt 23]}
  - {weight: 8, all: [free-width-N Gt 35]}
  # Of equally wide nodes, a pair prefers one without a wide set of four to break up, and a larger job one without a linked pair.
  - {max: 2, weight: 2, all: [free-width-4 Lt 17]}
  - {min: 3, weight: 2, all: [free-width-2 Lt 1]}
  # One card has no width, so it goes where it costs the fewest lanes.
  - {min: 1, max: 1, weight: 30, all: [free-lanes-lost Lt 1]}
  - {min: 1, max: 1, weight: 7, all: [free-lanes-lost Lt 4]}
  - {min: 1, max: 1, weight: 5, all: [free-lanes-lost Lt 8]}
  - {min: 1, max: 1, weight: 4, all: [free-lanes-lost Lt 12]}
  - {min: 1, max: 1, weight: 6, all: [free-lanes-lost Lt 16]}
  - {min: 1, max: 1, weight: 9, all: [free-lanes-lost Lt 24]}
  - {min: 1, max: 1, weight: 7, all: [free-width-2 Lt 9]}
pack:
  - {min: 1, max: 1, weight: 1, all: [free-count Lt 2]}
  - {min: 1, max: 2, weight: 1, all: [free-count Lt 3]}
  - {min: 1, max: 3, weight: 1, all: [free-count Lt 4]}
  - {min: 1, max: 4, weight: 1, all: [free-count Lt 5]}
  - {min: 1, max: 5, weight: 1, all: [free-count Lt 6]}
  - {min: 1, max: 6, weight: 1, all: [free-count Lt 7]}
  - {min: 1, max: 7, weight: 1, all: [free-count Lt 8]}
  - {min: 1, max: 1, weight: 9, all: [free-percent Lt 100]}
  - {min: 1, max: 1, weight: 4, all: [free-percent Lt 50]}
  # The wider the nodes, the larger their sums, and the more weight it takes to pack them.
  - {weight: 1, all: [free-width-N Gt 1, free-percent Lt 50]}
  - {weight: 1, all: [free-width-N Gt 3, free-percent Lt 75]}
  - {weight: 10, all: [free-width-N Gt 11, free-percent Lt 100]}
  - {weight: 5, all: [free-width-N Gt 11, free-percent Lt 50]}
