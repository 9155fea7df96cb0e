"""From a recipe, the user's defaults and flags to one run's settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import FdgError, unknown
from ..methods.base import Method
from ..methods.built_in import built_in
from ..methods.registry import Registry, spelling
from ..spec import catalog, hub
from ..spec.base import flatten
from ..spec.settings import Recipe, Settings
from ..spec.workspace import UserConfig

# Setting one of these drops the others from the layers beneath, where they would otherwise win.
_REPLACES = {
    "epochs": ("steps", "least_steps"),
    "lr": ("lr_per_512",),
    "warmup_share": ("warmup_epochs",),
    "step_share": ("step_epochs",),
}
_FROM_SCRATCH, _OWN_DATA = "from-scratch", "own-data"


def resolve(
    dataset: str, choices: Mapping[str, Any], config: UserConfig, registry: Registry | None = None
) -> tuple[str, Settings]:
    """The recipe's name and the settings. `choices` has dotted settings and `recipe`, and wins over all else."""
    registry, known = registry or Registry(), catalog.datasets().get(dataset)
    defaults = {key: value for key, value in flatten(config.defaults).items() if key != "seeds"}
    chosen = defaults | dict(choices)
    asked_for = str(chosen.get("backbone") or (known and known.backbone) or catalog.recipes()["common"]["backbone"])
    hosted = hub.hub_model(asked_for.removeprefix(hub.PREFIX)) if asked_for.startswith(hub.PREFIX) else None
    model, _, tag = (asked_for, "", "") if hosted else asked_for.partition(".")
    name = next((name for name, entry in catalog.backbones().items() if entry.model == model), model)
    backbone = catalog.backbone(hosted.architecture if hosted else name)
    own = {"normalisation": "backbone", "image_size": hosted.image_size} if hosted else {"weights": backbone.weights}
    recipe = str(chosen.get("recipe") or backbone.recipe or backbone.family)

    def values_when(conditions: Sequence[str]) -> dict[str, Any]:
        recipe_layers = _recipe_layers(recipe, conditions, config)
        return _merged({"weights": "default"}, own, *recipe_layers, defaults, {"weights": tag} if tag else {}, choices)

    # A user's folder may have the name of a backbone or a method, and must not get their settings.
    is_ambiguous = dataset in ("cnn", "mlp", _FROM_SCRATCH, _OWN_DATA, *catalog.backbones(), *built_in())
    conditions = [backbone.family, name, "" if is_ambiguous else dataset]
    before_methods = values_when(conditions)
    if before_methods["weights"] == "none":
        conditions.insert(1, _FROM_SCRATCH)
    if not known and not (chosen.get("recipe") and before_methods.get("published")):
        conditions.insert(0, _OWN_DATA)
    methods = registry.combine(str(values_when(conditions)["method"]))
    values = values_when([*conditions, *spelling(methods).split("+")])

    for key in ("recipe", "published"):
        values.pop(key, None)
    if scales_with_batch := "lr_per_512" in values:
        values["lr"] = values.pop("lr_per_512")
    values |= {"backbone": catalog.backbone_for_weights(name, str(values["weights"])), "method": spelling(methods)}
    settings = _validated(values, methods, registry)
    # A distortion that the user has set is theirs to judge, and one that is off needs no check.
    unchecked = () if "check_distortions" in chosen else chosen
    checked = tuple(name for name in settings.check_distortions if getattr(settings, name) and name not in unchecked)
    lr = settings.lr * settings.batch_size / 512 if scales_with_batch else settings.lr
    return recipe, settings.model_copy(update={"lr": lr, "check_distortions": checked, "hub": hosted})


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """A later layer wins."""
    values: dict[str, Any] = {}
    for layer in layers:
        replaced = {other for key in layer for other in _REPLACES.get(key, ())}
        values = {key: value for key, value in values.items() if key not in replaced} | dict(layer)
    return values


def _validated(values: dict[str, Any], methods: Sequence[type[Method]], registry: Registry) -> Settings:
    """The options of a method that the run lacks are checked too: a table sets them once for all its rows."""
    records = {method.name: registry.record(method) for method in methods}
    for name in records.keys() & Settings.model_fields.keys():
        raise FdgError(f"The method '{name}' has the name of a setting. Rename it.")
    owners = {method.section_name(): method for method in (*built_in().values(), *methods)}
    given: dict[str, dict[str, Any]] = {section: {} for section in owners}
    for key in (key for key in values if key not in Recipe.model_fields):
        section, _, option = key.partition(".")
        if option and section not in owners and (idle := registry.plugin(section)):
            owners[section], given[section] = idle.method, {}
        if section not in owners or option not in owners[section].Options.model_fields:
            options = (f"{name}.{option}" for name, owner in owners.items() for option in owner.Options.model_fields)
            raise unknown("setting", key, [*Recipe.model_fields, *options])
        given[section][option] = values[key]
    sections = {
        section: owner.Options.parse(given[section], "Settings", section).model_dump(mode="json")
        for section, owner in owners.items()
        if owner.Options.model_fields
    }
    in_use = {method.section_name() for method in methods}
    options_in_use = {section: parsed for section, parsed in sections.items() if section in in_use}
    plain = {key: value for key, value in values.items() if key in Recipe.model_fields}
    return Settings.parse(plain | {"options": options_in_use, "methods": records}, "Settings")


def _recipe_layers(recipe: str, conditions: Sequence[str], config: UserConfig) -> list[dict[str, Any]]:
    """The recipe's ancestors first. Each gives its own values, then those of its `when` tables that apply."""
    recipes = catalog.recipes() | config.recipes
    layers: list[dict[str, Any]] = []
    seen: list[str] = []
    while "common" not in seen:
        if recipe not in recipes:
            raise unknown("recipe", recipe, recipes.keys() - {"common"})
        if recipe in seen:
            raise FdgError(f"Recipes extend each other in a circle: {' -> '.join([*seen, recipe])}.")
        seen.append(recipe)
        values = dict(recipes[recipe])
        when, recipe = values.pop("when", {}), values.pop("extends", "common")
        if not isinstance(recipe, str):
            raise FdgError(f"Recipe {seen[-1]}: 'extends' is the name of one recipe, not {recipe!r}.")
        if not isinstance(when, dict) or not all(isinstance(table, dict) for table in when.values()):
            raise FdgError(f"Recipe {seen[-1]}: 'when' holds tables, such as [recipes.{seen[-1]}.when.pacs].")
        layers[:0] = [flatten(values), *(flatten(when[key]) for key in conditions if key in when)]
    return layers
