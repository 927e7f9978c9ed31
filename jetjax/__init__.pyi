from . import features as features
from . import kinematics as kinematics
from .batching import compute as compute
from .errors import InputError as InputError
from .jets import Jets as Jets
from .sample import Sample as Sample
from .workflows.generation import generate as generate
from .workflows.loading import load as load
