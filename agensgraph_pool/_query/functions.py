"""What is known about the server's built-in functions and types, by name."""

from enum import Enum, auto

from .tokens import word_set


class Type(Enum):
    """The type that the server gives an expression."""

    JSON = auto()
    TEXT = auto()
    NUMBER = auto()
    BOOLEAN = auto()
    TIME = auto()
    ID = auto()
    ELEMENT = auto()
    """A vertex or an edge."""
    PATH = auto()
    ELEMENTS = auto()
    ARRAY = auto()
    UNKNOWN = auto()


def _types(**names: str) -> dict[bytes, Type]:
    return {name: Type[type] for type, words in names.items() for name in word_set(words)}


CAST_TYPES = _types(
    JSON="jsonb",
    TEXT="text varchar bpchar char character",
    NUMBER="int2 int4 int8 int integer smallint bigint float4 float8 float real double numeric",
    BOOLEAN="bool boolean",
    TIME="date time timetz timestamp timestamptz interval",
    ID="graphid",
)
RESULT_TYPES = _types(
    JSON="""tolower toupper trim tostring string_reverse label labels type properties keys collect
        rand to_jsonb jsonb_build_object jsonb_build_array jsonb_agg jsonb_strip_nulls jsonb_set""",
    TEXT="""lower upper initcap btrim lpad rpad concat concat_ws substring substr split_part repeat
        translate regexp_replace format to_char md5 tostringornull jsonb_typeof current_setting""",
    NUMBER="count strpos char_length array_size str_size date_part random pi",
    BOOLEAN="toboolean tobooleanornull isempty",
    TIME="now clock_timestamp date_trunc to_date to_timestamp age datetime localdatetime get_time",
    ID="id start_id end_id",
    ELEMENT="startnode endnode start_vertex end_vertex",
    ELEMENTS="nodes vertices relationships edges",
    ARRAY="split string_to_array regexp_split_to_array regexp_match",
)
GIVE_ARRAYS = word_set("array_agg") | {
    name for name, kind in RESULT_TYPES.items() if kind in (Type.ELEMENTS, Type.ARRAY)
}
# These have one form for jsonb and others for SQL's types, and give what they are given.
KEEP_TYPE = word_set("ltrim rtrim replace reverse tail abs ceil floor round sign max min")
FLOAT_TYPES = word_set("float4 float8 float real double")
KEEP_FLOAT = word_set("sum avg min max stdev stdevp abs ceil floor round sqrt exp")
TAKE_JSON = word_set("tolower toupper trim tostring string_reverse keys head last tail")
TAKE_NUMBERS = word_set(
    "abs ceil floor sign sqrt exp acos asin atan atan2 cos cot tan degrees radians jsonb_sin"
)
# Given a literal string, these do what the cast of the same name does.
CONVERT_STRINGS = word_set("date timetz graphid")
# These functions write nothing, but two calls can give two results.
UNREPEATABLE = word_set("rand random clock_timestamp gen_random_uuid")
AGGREGATES = word_set(
    """
    count sum avg min max collect stdev stdevp array_agg string_agg json_agg jsonb_agg bool_and
    bool_or
    """
)
GIVE_ROWS = word_set(
    """
    unnest generate_series jsonb_array_elements jsonb_array_elements_text jsonb_each
    jsonb_object_keys jsonb_path_query regexp_matches regexp_split_to_table
    """
)
PURE = frozenset(
    [*AGGREGATES, *GIVE_ROWS, *RESULT_TYPES, *KEEP_TYPE, *TAKE_JSON, *TAKE_NUMBERS, *UNREPEATABLE]
) | word_set(
    """
    percentilecont percentiledisc row_number rank dense_rank lag lead coalesce nullif greatest least
    exists current_time current_timestamp localtime localtimestamp
    ceiling trunc power mod ln log log10 sin e length size left right position overlay extract
    tointeger tofloat tointegerlist tofloatlist tostringlist range
    array_length cardinality to_json json_build_object jsonb_array_length version
    """
)
