"""Which recipe does each task."""

from memfit.errors import InputError
from memfit.prepare.ner import NerRecipe
from memfit.prepare.options import RecipeOptions
from memfit.prepare.pack import PackRecipe
from memfit.prepare.pretrain import PretrainRecipe
from memfit.prepare.qa import QaRecipe
from memfit.prepare.recipe import Recipe
from memfit.prepare.text import TextRecipe
from memfit.tokenize.tokenizer_folder import TokenizerFolder

_RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (TextRecipe, PackRecipe, PretrainRecipe, QaRecipe, NerRecipe)
}


def make_recipe(name: str, folder: TokenizerFolder, options: RecipeOptions) -> Recipe:
    if name not in _RECIPES:
        raise InputError(f"--task {name} is not one of prepare's: give {', '.join(_RECIPES)}")
    for option, value in vars(options).items():
        if value is not None and option not in ("max_length", "seed", *_RECIPES[name].flags):
            takers = " or ".join(other for other, recipe in _RECIPES.items() if option in recipe.flags)
            raise InputError(f"--{option.replace('_', '-')} is for --task {takers}, not {name}: leave it out")
    return _RECIPES[name](folder, options)
