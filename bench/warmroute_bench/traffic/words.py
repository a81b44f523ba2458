"""Filler text. The words are common enough to be one token each under most tokenizers."""

from random import Random

_TEXT = """
the and for are but not you all any can had her was one our out day get has him his how man new now
old see two way who boy did its let put say she too use add air ask bad bed big box car cut end eye
far few fit fix fun job key law lot low map mix net oil own pay red row run sea set sit sun tax top
try war win yes able also area back ball bank base best bird blue boat body book both call card
care case city code cold come cost dark data date deal deep door down draw drop each east easy edge
face fact fall farm fast feel file fill find fire fish five food foot form four free full game give
goal gold good grow half hand hard head hear heat help here high hill hold home hope hour idea item
join just keep kind know lake land last late lead left less life line link list live load long look
loop main make many mark mean mind miss moon more most move much must name near need next note only
open over page park part pass past path pick plan play pull push rain rate read real rest ride ring
rise road rock role room root rule safe same save seat seem send ship shop show side sign site size
slow snow soft some song soon sort star stay step stop such sure take talk task team tell term test
text than that them then they this time tool town tree true turn type unit user very view wait walk
wall want warm wave week well west what when wide will wind with wood word work year about after
again begin black block board break bring build carry cause check child class clean clear close
count cover early earth error event every field final first floor force found frame front given
great green group happy heart heavy horse house image input large later learn leave level light
local model money month music never night north often order other paper place plant point power
press quick quiet range reach ready right river round scale sense serve shape share short small
sound south space speed stand start state still stone store story study table thing think three
today total train under until value voice watch water where while white whole world write young
"""

WORDS = tuple(_TEXT.split())


def filler(rng: Random, tokens: int) -> str:
    return " ".join(rng.choices(WORDS, k=tokens))
