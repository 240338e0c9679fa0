"""`srun python -m hftrain.cluster OVERRIDES`, one task on each node, from a user's own sbatch script."""

import sys

from hftrain.cluster.job import main

if __name__ == "__main__":
    main(sys.argv[1:])
