"""$ESTIMATION: which approximation of the likelihood a stream asks for."""

from dataclasses import dataclass

from covstep_nlmixr2.nonmem.stream import Edit, Span, Stream, is_short_for

_UNHONOURED = {
    "LIKELIHOOD": "a likelihood of your own (LIKELIHOOD)",
    "-2LOGLIKELIHOOD": "a likelihood of your own (-2LL)",
    "-2LLIKELIHOOD": "a likelihood of your own (-2LL)",
    "CENTERING": "CENTERING",
}


@dataclass(frozen=True)
class Method:
    """That of the last $ESTIMATION, which inherits the options of those before it."""

    name: str
    """"FO", "FOCE" or "LAPLACE", or another as NONMEM names it, such as "SAEM". "" for none."""
    interaction: bool = False
    position: int = 0
    adds_constants: tuple[bool, bool] = (False, False)
    """Whether NONMEM's OFV has log(2 pi) for each observation, and for each eta of each subject."""

    @property
    def is_conditional(self) -> bool:
        return self.name in ("FOCE", "LAPLACE")

    @property
    def estimation(self) -> str:
        """The nearest of covstep's. NONMEM's EM methods assume interaction."""
        if self.name == "FOCE" and not self.interaction:
            return "foce"
        return "laplace" if self.name == "LAPLACE" else "focei"

    @property
    def description(self) -> str:
        if not self.name:
            return "a stream with no $ESTIMATION"
        return self.name + " with interaction" * (
            self.interaction and self.name in ("FO", "FOCE", "LAPLACE")
        )


def read_method(stream: Stream) -> Method:
    name = "FO" if stream.named("ESTIMATION") else ""
    flags = dict.fromkeys(("INTERACTION", "LAPLACIAN", "LNTWOPI", "OLNTWOPI"), False)
    for option in stream.options("ESTIMATION", ["METHOD"]):
        word = option.name.upper().replace("LAPLACE", "LAPLACIAN")
        for unhonoured, what in _UNHONOURED.items():
            if option.is_short_for(unhonoured):
                stream.refuse(option.span.start, what)
        if option.is_short_for("METHOD"):
            name = _method_name((option.value or "").upper())
        elif word in ("COND", "CONDITIONAL"):
            name = "FOCE"
        for flag in flags:
            if is_short_for(word.removeprefix("NO"), flag):
                flags[flag] = not word.startswith("NO") and option.value != "0"
    if flags["LAPLACIAN"] and name in ("FO", "FOCE"):
        name = "LAPLACE"
    position = max((record.start for record in stream.named("ESTIMATION")), default=0)
    return Method(name, flags["INTERACTION"], position, (flags["LNTWOPI"], flags["OLNTWOPI"]))


def _method_name(given: str) -> str:
    if given == "1" or is_short_for(given, "CONDITIONAL"):
        return "FOCE"
    return "FO" if given == "0" or is_short_for(given, "ZERO") else given


def method_edits(stream: Stream, method: Method) -> list[Edit]:
    """The edits that make `method` the stream's. Its own records stay, as comments."""
    own = read_method(stream)
    if (own.name, own.interaction) == (method.name, method.interaction):
        return []
    options = " INTERACTION" * method.interaction + " LAPLACIAN" * (method.name == "LAPLACE")
    record = f"$ESTIMATION METHOD=1{options} MAXEVAL=9999 NOABORT ; as in covstep's search\n"
    records = stream.named("ESTIMATION")
    place = records[-1].body.end if records else len(stream.text)
    new = ("" if stream.text[:place].endswith("\n") else "\n") + record
    return [*map(stream.commenting_out, records), (Span(place, place), new)]
