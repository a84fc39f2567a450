"""A DataFrame's columns as a task's fields: text, or words from strings or from Spark NLP's annotations."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import ArrayType, BinaryType, MapType, StringType, StructField, StructType

from memfit.errors import InputError
from memfit.tables.columns import find_fields, missing_column
from memfit.tables.rows import InputColumn

# Spark NLP's kinds of annotation that have one for each word.
_OF_WORDS = {"tokens": ("token",), "tags": ("named_entity", "pos", "token")}


class Frame:
    """A DataFrame whose columns go by their places: Spark cannot look up `a.b`, or a name used twice."""

    def __init__(self, df: DataFrame, name: str = "the DataFrame") -> None:
        self.name, self.fields = name, df.schema.fields
        self.names = [field.name for field in self.fields]
        self.df = df.toDF(*map(place_name, range(len(self.names))))

    def find(self, wanted: Sequence[Sequence[InputColumn]]) -> dict[str, int]:
        """Each role's place."""
        found = find_fields(wanted, self.names, self.name)
        if found is None:
            raise missing_column(wanted, self.names, self.name)
        for name in found.values():
            if self.names.count(name) > 1:
                raise InputError(f"{self.name} has two columns named {name!r}: rename one")
        return {role: self.names.index(name) for role, name in found.items()}

    def is_list(self, place: int) -> bool:
        return isinstance(self.fields[place].dataType, ArrayType)

    def is_plain(self, place: int) -> bool:
        """Whether a task can read the column as it is."""
        kind = self.fields[place].dataType
        return isinstance(kind.elementType if isinstance(kind, ArrayType) else kind, StringType | BinaryType)

    def text(self, place: int) -> Column:
        field, column = self.fields[place], functions.col(place_name(place))
        if isinstance(field.dataType, ArrayType | MapType | StructType):
            fix = f"`{field.name}`[0].result" if _is_annotations(field) else "a column of strings"
            raise InputError(
                f"the column {field.name!r} of {self.name} is {field.dataType.typeName()}, not text: "
                f"select {fix}, and name that"
            )
        return column if self.is_plain(place) else column.cast("string")

    def words(self, place: int, role: str) -> Column:
        field, column = self.fields[place], functions.col(place_name(place))
        if _is_annotations(field):
            kind = (field.metadata or {}).get("annotatorType", "token")
            if kind not in _OF_WORDS[role]:
                raise InputError(
                    f"the column {field.name!r} of {self.name} holds {kind} annotations, which are not "
                    f"{role}: name a column of {_OF_WORDS[role][0]} annotations"
                )
            return column.getField("result")
        kind = field.dataType
        if not isinstance(kind, ArrayType) or isinstance(kind.elementType, ArrayType | MapType | StructType):
            raise InputError(
                f"the column {field.name!r} of {self.name} is {kind.simpleString()[:80]}: {role} must be an "
                "array of strings, or of Spark NLP annotations"
            )
        return column.cast("array<string>")


def place_name(place: int) -> str:
    return f"_{place}"


def _is_annotations(field: StructField) -> bool:
    item = field.dataType.elementType if isinstance(field.dataType, ArrayType) else None
    return isinstance(item, StructType) and "result" in item.names and item["result"].dataType == StringType()
