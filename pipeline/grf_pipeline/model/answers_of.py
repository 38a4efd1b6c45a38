"""Which answers a model has."""

from grf_pipeline.learners.predictors import ForestPredictor
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.design_answers import BY_STRATEGY
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.fitted import Model
from grf_pipeline.model.forest_answers import ForestAnswers
from grf_pipeline.model.partitioned_answers import PartitionedAnswers, PartitionedForestAnswers
from grf_pipeline.model.partitioned_effect_answers import PartitionedEffectAnswers
from grf_pipeline.runtime.context import Context


def answers_of(model: Model, context: Context) -> Answers:
    """All that this model can answer."""
    kinds: tuple[type[Answers], type[Answers]] = Answers, PartitionedAnswers
    if isinstance(model.predictor, ForestPredictor):
        kinds = ForestAnswers, PartitionedForestAnswers
        if model.moment.strategy:
            kinds = BY_STRATEGY.get(
                model.moment.strategy, (EffectAnswers, PartitionedEffectAnswers)
            )
    return kinds[model.table_rows is not None](model, context)
