from . import analytic as analytic
from . import files as files
from . import models as models  # type: ignore[attr-defined]
from . import plots as plots
from . import testing as testing
from .analytic.model_comparison import compare_evidence as compare_evidence
from .api import check as check
from .api import compare as compare
from .api import exact as exact
from .api import find_reference as find_reference
from .api import lint as lint
from .api import reparameterize as reparameterize
from .api import sample as sample
from .averaging import expectation as expectation
from .calibration.report import Calibration as Calibration
from .calibration.run import calibrate as calibrate
from .core.findings import Finding as Finding
from .distributions.expectations import entropy as entropy
from .distributions.expectations import kl_divergence as kl_divergence
from .distributions.posterior import Posterior as Posterior
from .errors import ImproperPosterior as ImproperPosterior
from .errors import InputError as InputError
from .errors import NoExactPosterior as NoExactPosterior
from .errors import SamplingError as SamplingError
from .errors import UnknownMoment as UnknownMoment
from .reporting.archive import load as load
from .scorecards import Scorecard as Scorecard
from .scorecards import scorecard as scorecard
from .textbook import Textbook as Textbook
from .verdict import Report as Report

__version__: str
